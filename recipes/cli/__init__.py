"""What commands share: flags, the console and exit statuses. Nothing here imports TensorFlow on import."""
