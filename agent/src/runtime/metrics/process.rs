//! The usual `process_*` metrics, read at each scrape.

use procfs::process::Process;
use prometheus_client::collector::Collector;
use prometheus_client::encoding::{DescriptorEncoder, EncodeMetric};
use prometheus_client::metrics::counter::ConstCounter;
use prometheus_client::metrics::gauge::ConstGauge;

#[derive(Debug)]
pub struct ProcessMetrics;

impl Collector for ProcessMetrics {
    fn encode(&self, mut encoder: DescriptorEncoder) -> std::fmt::Result {
        let read =
            Process::myself().and_then(|process| Ok((process.stat()?, process.fd_count()?, procfs::boot_time_secs()?)));
        let Ok((stat, descriptors, boot)) = read else { return Ok(()) };
        let seconds = |ticks: u64| ticks as f64 / procfs::ticks_per_second() as f64;
        let cpu = ConstCounter::new(seconds(stat.utime + stat.stime));
        cpu.encode(encoder.encode_descriptor("process_cpu_seconds", "CPU time used.", None, cpu.metric_type())?)?;
        for (name, help, value) in [
            ("process_resident_memory_bytes", "Resident memory.", (stat.rss * procfs::page_size()) as f64),
            ("process_virtual_memory_bytes", "Virtual memory.", stat.vsize as f64),
            ("process_open_fds", "Open file descriptors.", descriptors as f64),
            ("process_start_time_seconds", "Start time since the epoch.", boot as f64 + seconds(stat.starttime)),
        ] {
            let gauge = ConstGauge::new(value);
            gauge.encode(encoder.encode_descriptor(name, help, None, gauge.metric_type())?)?;
        }
        Ok(())
    }
}
