"""The two formats called LabelMe: the desktop tool's JSON, and the web tool's XML."""
