//! The client of generic netlink, through which WireGuard and IPVS are configured.

use std::io;

use super::message::{Message, request, text};
use super::socket::Socket;

/// The kernel does not check it for any command that we send.
const VERSION: u8 = 1;

/// Speaks to one family.
pub struct GenericClient {
    socket: Socket,
    family: u16,
}

impl GenericClient {
    /// Looks up the family on a socket of [`Bus::Generic`](super::Bus::Generic), which makes the kernel load its module.
    /// Fails with `ENOENT` if there is no such family.
    pub fn connect(socket: Socket, name: &str) -> io::Result<Self> {
        let mut controller = Self { socket, family: libc::GENL_ID_CTRL as u16 };
        let name = text(libc::CTRL_ATTR_FAMILY_NAME as u16, name);
        let mut family = None;
        controller.ask(libc::CTRL_CMD_GETFAMILY as u8, libc::NLM_F_ACK, &name, |answer| {
            family = answer.attributes().array(libc::CTRL_ATTR_FAMILY_ID as u16).map(u16::from_ne_bytes);
        })?;
        let family = family.ok_or(io::Error::from_raw_os_error(libc::ENOENT))?;
        Ok(Self { socket: controller.socket, family })
    }

    /// `flags` must ask for an acknowledgement or for a dump.
    pub fn ask(&mut self, command: u8, flags: i32, attributes: &[u8], each: impl FnMut(Message)) -> io::Result<()> {
        self.socket.ask(&request(self.family, [command, VERSION, 0, 0], flags, attributes), each)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Namespace;
    use crate::netlink::{BUFFER_BYTES, Bus};

    #[test]
    fn a_family_is_found_by_its_name() {
        let namespace = Namespace::scratch().expect("this test needs root");
        let socket = || namespace.run(|| Ok(Socket::open(Bus::Generic, BUFFER_BYTES).unwrap())).unwrap();
        assert_eq!(GenericClient::connect(socket(), "nlctrl").unwrap().family, libc::GENL_ID_CTRL as u16);
        let missing = GenericClient::connect(socket(), "nodeweir-none").err().unwrap();
        assert_eq!(missing.raw_os_error(), Some(libc::ENOENT));
    }
}
