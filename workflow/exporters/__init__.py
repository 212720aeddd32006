"""Write a store's contents in other formats."""
