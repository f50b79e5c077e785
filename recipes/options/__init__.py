"""Each recipe's options, as frozen records by subject. A field declares its flag. Nothing here imports TensorFlow."""
