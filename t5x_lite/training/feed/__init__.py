"""From a run's text or labelled examples to the batches that its steps take."""
