"""From the model's graph to a step's ops: this is where each tensor gets its layout."""
