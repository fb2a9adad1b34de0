"""Where work runs: in this process or on Ray actors. The only importer of Ray."""
