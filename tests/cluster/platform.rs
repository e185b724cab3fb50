//! Every feature at once, for each kernel and Kubernetes version of the matrix.
