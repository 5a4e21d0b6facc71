"""The originals of what a view leaves out, and searching them."""
