"""Running an artifact on a mesh, with a thread or an MPI process for each rank."""
