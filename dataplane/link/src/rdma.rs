//! RDMA devices, as `rdma` lists and changes them. The numbers are from `rdma_netlink.h`.

use std::collections::BTreeMap;
use std::io;
use std::path::Path;

use nodeweir_model::nic::{DeviceFile, RdmaScope};

use crate::netlink::{Attributes, BUFFER_BYTES, Bus, Socket, attribute, bare_request, text};
use crate::{Error, Namespace};

const DEVICES: u16 = 5 << 10;
const GET: u16 = DEVICES + 1;
const SET: u16 = DEVICES + 2;
const NEW_LINK: u16 = DEVICES + 3;
const DELETE_LINK: u16 = DEVICES + 4;
const GET_PORT: u16 = DEVICES + 5;
const GET_SYSTEM: u16 = DEVICES + 6;
const GET_FILE: u16 = DEVICES + 15;

const INDEX: u16 = 1;
const NAME: u16 = 2;
const LINK_INDEX: u16 = 50;
const LINK_NAME: u16 = 51;
const LINK_TYPE: u16 = 65;
const IS_SHARED: u16 = 66;
const NAMESPACE: u16 = 68;
const FILE_TYPE: u16 = 69;
const FILE_NAME: u16 = 70;
const FILE_NUMBER: u16 = 72;
const DRIVER: u16 = 73;
const SOFT_ROCE_DRIVER: u32 = 14;

#[derive(Clone, Debug)]
pub struct RdmaDevice {
    index: u32,
    pub name: String,
}

/// It stays bound to the network namespace in which it was opened.
pub struct Rdma(Socket);

impl Rdma {
    /// Opening a socket would load the kernel's RDMA modules, which a node without RDMA has no use for.
    pub fn is_loaded() -> bool {
        Path::new("/sys/class/infiniband").exists()
    }

    pub fn open() -> Result<Self, Error> {
        Socket::open(Bus::Rdma, BUFFER_BYTES).map(Self).map_err(Error::during("open an RDMA socket"))
    }

    pub fn scope(&mut self) -> Result<RdmaScope, Error> {
        let modes = self.ask(GET_SYSTEM, libc::NLM_F_ACK, &[], |answer| answer.array::<1>(IS_SHARED));
        let is_exclusive = modes.map_err(Error::during("read RDMA's namespace mode"))? == [[0]];
        Ok(if is_exclusive { RdmaScope::OneNamespace } else { RdmaScope::AllNamespaces })
    }

    fn devices(&mut self) -> Result<Vec<RdmaDevice>, Error> {
        let device = |it: Attributes| {
            Some(RdmaDevice { index: u32::from_ne_bytes(it.array(INDEX)?), name: it.text(NAME)?.into() })
        };
        self.ask(GET, libc::NLM_F_DUMP, &[], device).map_err(Error::during("list RDMA devices"))
    }

    pub fn device(&mut self, name: &str) -> Result<Option<RdmaDevice>, Error> {
        Ok(self.devices()?.into_iter().find(|device| device.name == name))
    }

    /// The device of each link that has one, by the link's index.
    pub fn by_link(&mut self) -> Result<BTreeMap<u32, RdmaDevice>, Error> {
        let mut found = BTreeMap::new();
        for device in self.devices()? {
            let link = |port: Attributes| port.array(LINK_INDEX).map(u32::from_ne_bytes);
            // A device that has just gone has no ports.
            let links = self.ask(GET_PORT, libc::NLM_F_DUMP, &device.key(), link).unwrap_or_default();
            found.extend(links.into_iter().map(|link| (link, device.clone())));
        }
        Ok(found)
    }

    /// The character devices through which a program uses the device. The kernel loads their modules.
    pub fn files(&mut self, device: &RdmaDevice) -> Result<Vec<DeviceFile>, Error> {
        let file = |answer: Attributes| {
            let number = u64::from_ne_bytes(answer.array(FILE_NUMBER)?);
            let path = format!("/dev/infiniband/{}", answer.text(FILE_NAME)?);
            Some(DeviceFile { path, major: libc::major(number), minor: libc::minor(number) })
        };
        let verbs = self.ask(GET_FILE, libc::NLM_F_ACK, &device.verbs_key(), file);
        let mut files = verbs.map_err(Error::during(format_args!("find the verbs device of {}", device.name)))?;
        // Programs that exchange their addresses themselves work without the connection manager.
        files.extend(self.ask(GET_FILE, libc::NLM_F_ACK, &text(FILE_TYPE, "rdma_cm"), file).unwrap_or_default());
        Ok(files)
    }

    pub fn is_soft_roce(&mut self, device: &RdmaDevice) -> bool {
        let driver = |answer: Attributes| answer.array(DRIVER).map(u32::from_ne_bytes);
        self.ask(GET_FILE, libc::NLM_F_ACK, &device.verbs_key(), driver).is_ok_and(|it| it == [SOFT_ROCE_DRIVER])
    }

    /// The calling thread, too, must be in the device's namespace.
    pub fn move_to(&mut self, device: &RdmaDevice, namespace: &Namespace) -> Result<(), Error> {
        let request = [device.key(), attribute(NAMESPACE, &namespace.descriptor().to_ne_bytes())].concat();
        self.tell(SET, &request).map_err(Error::during(format_args!("move RDMA device {}", device.name)))
    }

    pub fn add_soft_roce(&mut self, name: &str, link: &str) -> Result<(), Error> {
        let request = [text(NAME, name), text(LINK_TYPE, "rxe"), text(LINK_NAME, link)].concat();
        self.tell(NEW_LINK, &request).map_err(Error::during(format_args!("add RDMA device {name}")))
    }

    pub fn delete_soft_roce(&mut self, device: &RdmaDevice) -> Result<(), Error> {
        self.tell(DELETE_LINK, &device.key()).map_err(Error::during(format_args!("delete RDMA device {}", device.name)))
    }

    fn tell(&mut self, command: u16, attributes: &[u8]) -> io::Result<()> {
        self.0.ask(&bare_request(command, libc::NLM_F_ACK, attributes), |_| ())
    }

    fn ask<T>(
        &mut self,
        command: u16,
        flags: i32,
        attributes: &[u8],
        read: impl Fn(Attributes) -> Option<T>,
    ) -> io::Result<Vec<T>> {
        let mut found = Vec::new();
        self.0.ask(&bare_request(command, flags, attributes), |it| found.extend(read(Attributes(it.payload()))))?;
        Ok(found)
    }
}

impl RdmaDevice {
    fn key(&self) -> Vec<u8> {
        attribute(INDEX, &self.index.to_ne_bytes())
    }

    fn verbs_key(&self) -> Vec<u8> {
        [self.key(), text(FILE_TYPE, "uverbs")].concat()
    }
}
