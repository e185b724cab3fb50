//! The lists of the `recent` match, which packets and programs write without an event.

use std::{fs, io};

use crate::Error;

/// The name of one. A list exists while a rule of either backend of iptables refers to it.
pub fn recent_list() -> Result<Option<String>, Error> {
    let first = match fs::read_dir("/proc/thread-self/net/xt_recent") {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        lists => lists.and_then(|mut lists| lists.next().transpose()),
    };
    let first = first.map_err(Error::during("list xt_recent's lists"))?;
    Ok(first.map(|list| list.file_name().to_string_lossy().into_owned()))
}
