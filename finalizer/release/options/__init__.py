"""The arguments of each public function. Nothing here imports TensorFlow."""
