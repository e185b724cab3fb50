//! kube-proxy's settings that have no effect here, and are accepted silently.

use clap::{Arg, ArgAction, ArgMatches, Command};

use super::values::Switch;

const FIELDS: &str = "clientConnection.acceptContentTypes clientConnection.burst clientConnection.contentType \
    clientConnection.qps configSyncPeriod enableProfiling featureGates ipvs.excludeCIDRs ipvs.strictARP \
    ipvs.tcpFinTimeout ipvs.tcpTimeout ipvs.udpTimeout logging.flushFrequency logging.options logging.vmodule metadata \
    portRange showHiddenMetricsForVersion windowsRunAsService winkernel";

const FLAGS: &str = "alsologtostderrthreshold boot-id-file machine-id-file config-sync-period feature-gates ipvs-exclude-cidrs ipvs-tcp-timeout \
    ipvs-tcpfin-timeout ipvs-udp-timeout kube-api-burst kube-api-content-type kube-api-qps log-backtrace-at log-dir \
    log-file log-file-max-size log-flush-frequency log-json-info-buffer-size log-text-info-buffer-size \
    proxy-port-range show-hidden-metrics-for-version stderrthreshold vmodule";

const SWITCHES: &str = "add-dir-header alsologtostderr ipvs-strict-arp legacy-stderr-threshold-behavior \
    log-json-split-stream log-text-split-stream logtostderr one-output profiling skip-headers skip-log-headers";

pub fn is_known_field(path: &str) -> bool {
    FIELDS.split(' ').any(|field| field == path)
}

#[derive(Clone, Debug)]
pub struct IgnoredFlags;

impl clap::Args for IgnoredFlags {
    fn augment_args(command: Command) -> Command {
        let hidden = |name| Arg::new(name).long(name).hide(true);
        command
            .args(FLAGS.split(' ').map(|name| hidden(name).action(ArgAction::Set).allow_negative_numbers(true)))
            .args(SWITCHES.split(' ').map(|name| hidden(name).switch(false)))
    }

    fn augment_args_for_update(command: Command) -> Command {
        Self::augment_args(command)
    }
}

impl clap::FromArgMatches for IgnoredFlags {
    fn from_arg_matches(_: &ArgMatches) -> Result<Self, clap::Error> {
        Ok(Self)
    }

    fn update_from_arg_matches(&mut self, _: &ArgMatches) -> Result<(), clap::Error> {
        Ok(())
    }
}
