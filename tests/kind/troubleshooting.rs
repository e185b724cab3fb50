//! The manual's "Troubleshooting", run as it is printed.

use nodeweir_lab::*;

const PATH: &str = "PATH=$HOME/.local/bin:$PATH";

/// The cluster has the manual's pods and Service, and a policy that has dropped the client's packets.
pub fn every_command_runs(kind: &Kind) {
    let page = std::fs::read_to_string(project().join("docs/troubleshooting.md")).unwrap();
    let blocks = page.split("```sh\n").skip(1).map(|rest| rest.split("```").next().unwrap());
    let commands: Vec<_> = blocks.flat_map(str::lines).map(|line| line.replace("worker-1", "kind-worker")).collect();
    assert!(commands.len() > 12);
    for command in commands {
        // The manual's reader can interrupt a command, and a test cannot.
        let bounded =
            if command.contains("--follow") { format!("timeout 4 {command} || [ $? = 124 ]") } else { command };
        kind.sh(&format!("{PATH}; {bounded}"));
    }
    let followers = "kubectl nodeweir status --output json | jq '[.[].flows[0].followers] | add'";
    kind.prints(&format!("{PATH}; {followers}"), "0");
    let drops = kind.sh(&format!("{PATH}; kubectl nodeweir flows --verdict dropped --pod default/client"));
    assert!(drops.contains(" kind-worker dropped TCP default/client") && drops.contains("default/closed"), "{drops}");
}
