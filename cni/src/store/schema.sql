-- Version 1. `link` is the node's end of the veth pair.
-- A row that was rebuilt from the kernel has only its link.
CREATE TABLE attachments (
    link          TEXT PRIMARY KEY,
    network       TEXT,
    container_id  TEXT,
    ifname        TEXT,
    pod_namespace TEXT,
    pod_name      TEXT,
    pod_uid       TEXT
) WITHOUT ROWID;

CREATE TABLE leases (
    address TEXT PRIMARY KEY,
    link    TEXT NOT NULL REFERENCES attachments ON DELETE CASCADE
) WITHOUT ROWID;

-- An unspecified `host` address stands for all the node's addresses. The newest row wins a port.
CREATE TABLE host_ports (
    id       INTEGER PRIMARY KEY,
    link     TEXT NOT NULL REFERENCES attachments ON DELETE CASCADE,
    protocol TEXT NOT NULL,
    host     TEXT NOT NULL,
    pod      TEXT NOT NULL
);

-- The address that each range gave out last.
CREATE TABLE cursors (
    range   TEXT PRIMARY KEY,
    address TEXT NOT NULL
) WITHOUT ROWID;

-- The addresses freed last, which are the last to be given out again.
CREATE TABLE freed (
    id      INTEGER PRIMARY KEY,
    address TEXT NOT NULL
);

CREATE TRIGGER remember_freed AFTER DELETE ON leases BEGIN
    DELETE FROM freed WHERE address = old.address OR id <= (SELECT max(id) FROM freed) - 256;
    INSERT INTO freed (address) VALUES (old.address);
END;

PRAGMA user_version = 1;
