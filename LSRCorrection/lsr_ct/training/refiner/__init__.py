"""Training of the metal refiner: its examples, its losses and its loop."""
