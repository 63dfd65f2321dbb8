"""`torch_kband.adopt`: the mixers of a transformers model become ops. Nothing here imports transformers."""
