"""Language models that take and give text. `model` is the way in."""
