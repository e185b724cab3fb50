//! What a physical function holds about each of its virtual functions.

use std::fs;
use std::path::{Path, PathBuf};

use netlink_packet_route::RouteNetlinkMessage::{GetLink, NewLink, SetLink};
use netlink_packet_route::link::{
    LinkAttribute, LinkExtentMask, LinkVfInfo, VfInfo, VfInfoMac, VfInfoSpoofCheck, VfInfoTrust, VfInfoTxRate,
    VfInfoVlan,
};
use nodeweir_model::Mac;
use nodeweir_model::nic::VfSettings;

use crate::link::named;
use crate::{Error, Netlink};

/// Where a virtual function's settings are, as the links are named now.
#[derive(Clone, Debug)]
pub struct VirtualFunction {
    /// The physical function's link.
    pub parent: String,
    /// Its own link, if that is in this namespace.
    pub link: Option<String>,
    number: u32,
}

impl Netlink {
    /// `None` if that is no virtual function, or its physical function has no link here.
    pub fn virtual_function(&mut self, pci_bus_id: &str) -> Result<Option<VirtualFunction>, Error> {
        let own = Path::new("/sys/bus/pci/devices").join(pci_bus_id);
        let number = |entry: PathBuf| {
            let number = entry.file_name()?.to_str()?.strip_prefix("virtfn")?.parse().ok()?;
            entry.read_link().ok()?.ends_with(pci_bus_id).then_some(number)
        };
        let Some(number) = entries(&own.join("physfn")).find_map(number) else { return Ok(None) };
        let links =
            |device: &Path| entries(&device.join("net")).filter_map(|it| Some(it.file_name()?.to_str()?.into()));
        // A switch's representors are listed beside the physical function's own link.
        for parent in links(&own.join("physfn")) {
            let function = VirtualFunction { parent, link: links(&own).next(), number };
            if self.virtual_function_settings(&function)?.is_some() {
                return Ok(Some(function));
            }
        }
        Ok(None)
    }

    /// A setting that the driver does not report is `None`.
    pub fn virtual_function_settings(&mut self, function: &VirtualFunction) -> Result<Option<VfSettings>, Error> {
        let VirtualFunction { parent, number, .. } = function;
        let request = named(parent, [LinkAttribute::ExtMask(vec![LinkExtentMask::Vf, LinkExtentMask::SkipStats])]);
        let answers = self.ask(format_args!("read the virtual functions of {parent}"), GetLink(request), 0)?;
        let attributes = answers.into_iter().flat_map(|it| if let NewLink(it) = it { it.attributes } else { vec![] });
        let mut all = attributes.flat_map(|it| if let LinkAttribute::VfInfoList(all) = it { all } else { vec![] });
        let is_own = |info: &VfInfo| matches!(info, VfInfo::Mac(mac) if mac.vf_id == *number);
        Ok(all.find(|LinkVfInfo(infos)| infos.iter().any(is_own)).map(read))
    }

    /// Writes those that are `Some`. The kernel stops at the first that the driver refuses.
    pub fn set_virtual_function(&mut self, function: &VirtualFunction, settings: VfSettings) -> Result<(), Error> {
        let VirtualFunction { ref parent, number, .. } = *function;
        let VfSettings { mac, vlan, vlan_priority, spoof_check, trust, max_tx_rate } = settings;
        let infos = [
            mac.map(|mac| VfInfo::Mac(VfInfoMac::new(number, &mac.0))),
            vlan.map(|id| VfInfo::Vlan(VfInfoVlan::new(number, id.into(), vlan_priority.unwrap_or(0).into()))),
            spoof_check.map(|is_on| VfInfo::SpoofCheck(VfInfoSpoofCheck::new(number, is_on))),
            trust.map(|is_on| VfInfo::Trust(VfInfoTrust::new(number, is_on))),
            max_tx_rate.map(|rate| VfInfo::TxRate(VfInfoTxRate::new(number, rate))),
        ];
        let infos = LinkVfInfo(infos.into_iter().flatten().collect());
        // The kernel refuses an empty list.
        if infos.0.is_empty() {
            return Ok(());
        }
        let request = SetLink(named(parent, [LinkAttribute::VfInfoList(vec![infos])]));
        self.ask(format_args!("set virtual function {number} of {parent}"), request, 0).map(drop)
    }
}

fn entries(folder: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path())
}

fn read(LinkVfInfo(infos): LinkVfInfo) -> VfSettings {
    let mut settings = VfSettings::default();
    for info in infos {
        match info {
            VfInfo::Mac(it) => settings.mac = it.mac.first_chunk().copied().map(Mac),
            VfInfo::Vlan(it) => {
                settings.vlan = it.vlan_id.try_into().ok();
                settings.vlan_priority = it.qos.try_into().ok();
            }
            VfInfo::SpoofCheck(it) => settings.spoof_check = Some(it.enabled),
            VfInfo::Trust(it) => settings.trust = Some(it.enabled),
            VfInfo::TxRate(it) => settings.max_tx_rate = Some(it.rate),
            _ => {}
        }
    }
    settings
}
