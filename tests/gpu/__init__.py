"""`make test-gpu`. It needs only what hpctrain needs: no pytest, MPI, Horovod or shared files."""
