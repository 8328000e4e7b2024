"""Where a run's ranks start. Launchers know no models."""
