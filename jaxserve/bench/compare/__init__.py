"""`jaxserve bench compare`: whether two servers run the same model."""
