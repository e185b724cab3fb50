//! Finds the node's own pod ranges among the routes to thousands of Nodes.

use ipnet::IpNet;
use netlink_packet_route::RouteNetlinkMessage::{GetRoute, NewRoute};
use netlink_packet_route::route::RouteMessage;

use crate::netlink::Message;
use crate::route::ROUTE_PROTOCOL;
use crate::{Error, MAIN_TABLE, Netlink, Route};

impl Netlink {
    /// The destinations of our `unreachable` routes in the main table, without the guards.
    pub fn own_pod_ranges(&mut self) -> Result<Vec<IpNet>, Error> {
        // `rtm_protocol` and `rtm_type` of `struct rtmsg`.
        let is_wanted =
            |it: Message| matches!(*it.payload(), [_, _, _, _, _, ROUTE_PROTOCOL, _, libc::RTN_UNREACHABLE, ..]);
        let answers = self.dump_where("list routes", GetRoute(RouteMessage::default()), is_wanted)?;
        let routes = answers.iter().filter_map(|it| if let NewRoute(route) = it { Route::read(route) } else { None });
        Ok(routes.filter(|route| route.table == MAIN_TABLE).map(|route| route.destination).collect())
    }
}
