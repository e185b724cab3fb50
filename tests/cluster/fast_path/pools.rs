//! Which connections the cache takes, when none of them is busy.

use std::io::{Read, Write};
use std::net::TcpStream;
use std::time::Duration;

use nodeweir_lab::*;

use super::rig::{Ends, Rig, Target};

/// Answers of this size make the client's window grow with each.
fn use_once([client, server]: &Ends) {
    for (mut from, mut to, size) in [(client, server, 200), (server, client, 1000)] {
        from.write_all(&vec![0; size]).and_then(|()| to.read_exact(&mut vec![0; size])).unwrap();
    }
}

#[test]
fn a_connection_that_was_never_busy_is_cached_and_a_short_one_is_not() {
    let cluster = Cluster::start();
    let rig = Rig::new(&cluster);
    let open = |target: &Target| -> Ends {
        [TcpStream::from(rig.client.flow(Tcp, target.to).0), target.listener.accept().unwrap().0]
    };
    rig.targets.iter().cycle().take(400).for_each(|target| use_once(&open(target)));
    let pool = rig.targets.each_ref().map(open);
    within(Duration::from_secs(30), || {
        std::thread::sleep(Duration::from_millis(1200));
        let before = rig.node.counted("forwarded");
        pool.iter().for_each(use_once);
        Some(()).filter(|()| rig.node.counted("forwarded") == before).ok_or("the stack sees them")
    });
    assert_eq!(rig.node.metric("nodeweir_fast_path_connections"), 4.0);
    rig.all_live(&pool);
}
