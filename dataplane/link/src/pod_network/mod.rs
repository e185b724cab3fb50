//! The pod network's routes and tunnels in the kernel.

mod uplinks;
mod writer;

use nodeweir_model::Family;
use nodeweir_model::pod_network::{tunnel, wireguard};

pub use self::uplinks::{FLANNEL_LINK_PREFIX, node_routes, uplinks};
pub use self::writer::{Writer, Written};
use crate::route::GUARD_PROTOCOL;
pub use crate::route::ROUTE_PROTOCOL;
use crate::{Error, MAIN_TABLE, Netlink, Route};

/// Those in the main table, without the guards. One with several next hops comes once for each.
pub fn our_routes(netlink: &mut Netlink) -> Result<impl Iterator<Item = Route> + use<>, Error> {
    Ok(netlink
        .routes_of_all_tables()?
        .filter(|it| (it.route.table, it.route.protocol) == (MAIN_TABLE, ROUTE_PROTOCOL))
        .flat_map(|whole| whole.ways()))
}

/// Returns the names of what it has removed.
pub fn remove_all(netlink: &mut Netlink) -> Result<Vec<String>, Error> {
    let mut removed = Vec::new();
    for route in netlink.routes()? {
        let kind = match route.protocol {
            ROUTE_PROTOCOL => "route",
            GUARD_PROTOCOL => "guard route",
            _ => continue,
        };
        netlink.delete_whole_route(route)?;
        removed.push(format!("{kind} to {}", route.destination));
    }
    for rule in netlink.rules()? {
        netlink.delete_rule(rule)?;
        removed.push(rule.to_string());
    }
    netlink.delete_stray_rules()?;
    // The routes of our other tables go with the links.
    for name in Family::ALL.map(tunnel::name).into_iter().chain([wireguard::LINK.into()]) {
        if netlink.link(&name)?.is_some() {
            removed.push(format!("link {name}"));
        }
        netlink.delete_link(&name)?;
    }
    Ok(removed)
}
