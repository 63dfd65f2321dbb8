"""The lowerings that keep any state on chip: stepped and scanned."""
