"""Controllers for what is bought and sold: reservations, classes, overlays and catalogues."""
