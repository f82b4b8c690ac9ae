"""Running calibration batches through a model, and summing the statistics that methods ask for."""
