"""The parts of the model beside its location and scale, each with its own fit."""
