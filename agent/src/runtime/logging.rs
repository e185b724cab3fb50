use tracing::level_filters::LevelFilter;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::layer::SubscriberExt;
use tracing_subscriber::util::SubscriberInitExt;

use crate::options::LogFormat;

/// `verbosity` is on Kubernetes' scale.
pub fn start(format: LogFormat, verbosity: u32) {
    let ours = if verbosity >= 4 { LevelFilter::DEBUG } else { LevelFilter::INFO };
    // We report the libraries' errors ourselves, once, with what to do about them.
    let libraries = if verbosity >= 6 { LevelFilter::DEBUG } else { LevelFilter::OFF };
    let registry = tracing_subscriber::registry()
        .with(Targets::new().with_targets(["nodeweir", "dns"].map(|target| (target, ours))).with_default(libraries));
    let lines = tracing_subscriber::fmt::layer().with_writer(std::io::stderr).with_target(false);
    match format {
        LogFormat::Text => registry.with(lines).init(),
        LogFormat::Json => registry.with(lines.json().flatten_event(true)).init(),
    }
}
