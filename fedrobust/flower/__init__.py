"""The ClientApp, the Strategy, the round loop and the Grid. The only importer of Flower."""
