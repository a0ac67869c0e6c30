"""Ready-made spouts and bolts."""
