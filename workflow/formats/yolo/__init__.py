"""YOLO's text labels, as Ultralytics, Roboflow and Darknet lay them out."""
