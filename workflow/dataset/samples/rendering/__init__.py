"""How a transformed sample's pixels and planes are made."""
