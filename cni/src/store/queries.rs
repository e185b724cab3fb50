//! What is stored, and every statement that reads or writes it.

use std::net::{IpAddr, SocketAddr};
use std::str::FromStr;

use nodeweir_model::{Frontend, Protocol};
use rusqlite::types::{FromSql, FromSqlError, FromSqlResult, ValueRef};
use rusqlite::{Connection, Params, Result, params};

use super::{Error, Store};
use crate::Pool;
use crate::attachment::Attachment;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Pod {
    pub namespace: Option<String>,
    pub name: Option<String>,
    pub uid: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct HostPort {
    pub link: String,
    pub frontend: Frontend,
    pub pod: SocketAddr,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Lease {
    pub address: IpAddr,
    pub link: String,
    pub pod: Pod,
    /// The database was lost, and this lease was rebuilt from its link, without its pod's name and hostPorts.
    pub is_rebuilt: bool,
}

pub struct Record<'a> {
    pub network: &'a str,
    pub attachment: &'a Attachment,
    pub pod: &'a Pod,
    pub leases: &'a [(Pool, IpAddr)],
    /// Each frontend with its port in the pod.
    pub host_ports: &'a [(Frontend, u16)],
}

impl Store {
    /// The address that `pool` should give out next, passing over those that the caller finds `busy`. The `preferred`
    /// ones come first.
    pub(crate) fn next_free(
        &mut self,
        pool: Pool,
        preferred: &[IpAddr],
        mut busy: impl FnMut(IpAddr) -> Result<bool, Error>,
    ) -> Result<Option<IpAddr>, Error> {
        let (leased, freed, cursor) = self.transact(|db| {
            let leased: Vec<IpAddr> = column(db, "SELECT address FROM leases", [])?;
            let freed = column(db, "SELECT address FROM freed ORDER BY id", [])?;
            let cursor = column(db, "SELECT address FROM cursors WHERE range = ?", [pool.range().to_string()])?.pop();
            Ok((leased, freed, cursor))
        })?;
        let preferred =
            preferred.iter().copied().filter(|ip| pool.range().contains(ip) && pool.pod_addresses().contains(ip));
        for address in preferred.chain(pool.candidates(cursor, &freed)) {
            if !leased.contains(&address) && !busy(address)? {
                return Ok(Some(address));
            }
        }
        Ok(None)
    }

    /// Replaces whatever an earlier attempt left for the same attachment.
    pub(crate) fn record(
        &mut self,
        Record { network, attachment, pod, leases, host_ports }: &Record,
    ) -> Result<(), Error> {
        let link = attachment.link();
        self.transact(|db| {
            db.execute("DELETE FROM attachments WHERE link = ?", [&link])?;
            db.execute(
                "INSERT INTO attachments VALUES (?, ?, ?, ?, ?, ?, ?)",
                params![link, network, attachment.container_id, attachment.ifname, pod.namespace, pod.name, pod.uid],
            )?;
            for &(pool, address) in *leases {
                db.execute("INSERT INTO leases VALUES (?, ?)", [&address.to_string(), &link])?;
                db.execute("REPLACE INTO cursors VALUES (?, ?)", [pool.range().to_string(), address.to_string()])?;
                for &(frontend, port) in host_ports.iter().filter(|(frontend, _)| frontend.family().has(address)) {
                    add_host_port(db, &HostPort { link: link.clone(), frontend, pod: SocketAddr::new(address, port) })?;
                }
            }
            Ok(())
        })
    }

    /// Frees all that the attachment holds, and says whether that included hostPorts.
    pub(crate) fn release(&mut self, link: &str) -> Result<bool, Error> {
        self.transact(|db| {
            let host_ports = db.execute("DELETE FROM host_ports WHERE link = ?", [link])?;
            db.execute("DELETE FROM attachments WHERE link = ?", [link])?;
            Ok(host_ports > 0)
        })
    }

    pub(super) fn links(&mut self) -> Result<Vec<String>, Error> {
        self.transact(|db| column(db, "SELECT link FROM attachments", []))
    }

    pub(crate) fn links_in(&mut self, network: &str) -> Result<Vec<String>, Error> {
        self.transact(|db| column(db, "SELECT link FROM attachments WHERE network = ?", [network]))
    }

    pub(crate) fn addresses(&mut self, link: &str) -> Result<Vec<IpAddr>, Error> {
        self.transact(|db| column(db, "SELECT address FROM leases WHERE link = ?", [link]))
    }

    pub fn leases(&mut self) -> Result<Vec<Lease>, Error> {
        self.transact(|db| {
            let query = "SELECT address, link, pod_namespace, pod_name, pod_uid, container_id IS NULL
                 FROM leases JOIN attachments USING (link)";
            let lease = |row: &rusqlite::Row| {
                let (Text(address), link, namespace, name, uid, is_rebuilt) = row.try_into()?;
                Ok(Lease { address, link, pod: Pod { namespace, name, uid }, is_rebuilt })
            };
            db.prepare(query)?.query_map([], lease)?.collect()
        })
    }

    /// The addresses that were freed last, and have no lease now.
    pub fn freed(&mut self) -> Result<Vec<IpAddr>, Error> {
        self.transact(|db| column(db, "SELECT address FROM freed EXCEPT SELECT address FROM leases", []))
    }

    /// Stores again the hostPorts that were lost with the database.
    pub fn restore_host_ports(&mut self, ports: &[HostPort]) -> Result<(), Error> {
        self.transact(|db| ports.iter().try_for_each(|port| add_host_port(db, port)))
    }

    /// Oldest first.
    pub fn host_ports(&mut self) -> Result<Vec<HostPort>, Error> {
        self.transact(|db| {
            let mut statement = db.prepare("SELECT link, protocol, host, pod FROM host_ports ORDER BY id")?;
            let rows = statement.query_map([], |row| {
                let (link, Text::<Protocol>(protocol), Text(host), Text(pod)) = row.try_into()?;
                Ok(HostPort { link, frontend: Frontend::bound_to(host, protocol), pod })
            })?;
            rows.collect()
        })
    }
}

/// Does nothing if the pod is gone.
fn add_host_port(db: &Connection, HostPort { link, frontend, pod }: &HostPort) -> Result<()> {
    let values = [frontend.protocol().name(), &frontend.socket_address().to_string(), &pod.to_string(), link];
    db.execute("INSERT INTO host_ports SELECT NULL, link, ?, ?, ? FROM attachments WHERE link = ?", values)?;
    Ok(())
}

fn column<T: FromStr>(db: &Connection, query: &str, parameters: impl Params) -> Result<Vec<T>> {
    db.prepare(query)?.query_map(parameters, |row| row.get(0).map(|Text(value)| value))?.collect()
}

struct Text<T>(T);

impl<T: FromStr> FromSql for Text<T> {
    fn column_result(value: ValueRef<'_>) -> FromSqlResult<Self> {
        value.as_str()?.parse().map(Self).map_err(|_| FromSqlError::InvalidType)
    }
}
