"""The server's round, the ClientApp and the Grid between them. The only importer of Flower."""
