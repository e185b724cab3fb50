mod changes;
mod cluster;
mod encryption;
mod kernel;
mod routes;
