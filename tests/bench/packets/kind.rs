//! The kinds of path, their names, and what each is compared with.

use std::fmt;

#[derive(Clone, Copy, PartialEq)]
pub enum Dataplane {
    BareHosts,
    KubeProxy,
    FastPath,
    OrdinaryPath,
}

/// All but the last two lead from a pod through a ClusterIP to a pod.
#[derive(Clone, Copy, PartialEq)]
pub enum Route {
    Routed,
    UnderPolicy,
    OneNode,
    Vxlan,
    /// From an outside host, through one node, to a pod on another.
    NodePort,
    /// From a pod to an outside host.
    Masqueraded,
}

#[derive(Clone, Copy, PartialEq)]
pub struct PathKind(pub Dataplane, pub Route);

impl PathKind {
    /// For each of its rows, the name and the peer.
    pub fn comparisons(self) -> Vec<(String, Self)> {
        let Self(dataplane, route) = self;
        let peers_route = match route {
            Route::Routed | Route::UnderPolicy | Route::Vxlan => Route::Routed,
            Route::OneNode | Route::NodePort | Route::Masqueraded => route,
        };
        let mut rows = vec![(self.to_string(), Self(Dataplane::KubeProxy, peers_route))];
        if route == Route::Vxlan && dataplane != Dataplane::KubeProxy {
            rows.push((format!("{self}, to kube-proxy over VXLAN"), Self(Dataplane::KubeProxy, Route::Vxlan)));
        }
        rows
    }
}

impl fmt::Display for PathKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self.0 {
            Dataplane::BareHosts => "Two bare hosts",
            Dataplane::KubeProxy => "kube-proxy",
            Dataplane::FastPath => "Fast path",
            Dataplane::OrdinaryPath => "Ordinary path",
        })?;
        f.write_str(match self.1 {
            Route::Routed => "",
            Route::UnderPolicy => ", under policy",
            Route::OneNode => ", on one node",
            Route::Vxlan => ", VXLAN",
            Route::NodePort => ", NodePort",
            Route::Masqueraded => ", masqueraded",
        })
    }
}
