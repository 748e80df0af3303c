"""GKE and Compute Engine, through the Google API client."""
