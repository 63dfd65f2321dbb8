"""`kband bench`: model files under eager, Inductor and kband."""
