"""From a user's file to each rank's micro-batches."""
