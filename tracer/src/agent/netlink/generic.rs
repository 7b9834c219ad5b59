//! Generic netlink, where a family's number must be looked up by its name.

use std::{fmt::Debug, marker::PhantomData};

use anyhow::{Context as _, Result};
use netlink_packet_core::{Emitable, ParseableParametrized};
use netlink_packet_generic::{
    GenlFamily, GenlHeader, GenlMessage,
    ctrl::{GenlCtrl, GenlCtrlCmd, nlas::GenlCtrlAttrs},
};
use netlink_sys::protocols::NETLINK_GENERIC;

use super::{Netlink, attribute};

pub struct Family<M> {
    socket: Netlink,
    id: u16,
    messages: PhantomData<M>,
}

impl<M: GenlFamily + Debug + Emitable + ParseableParametrized<[u8], GenlHeader>> Family<M> {
    /// This makes the kernel load the family's module.
    pub fn open() -> Result<Self> {
        let socket = Netlink::open(NETLINK_GENERIC)?;
        let name = GenlCtrlAttrs::FamilyName(M::family_name().to_owned());
        let mut lookup =
            GenlMessage::from_payload(GenlCtrl { cmd: GenlCtrlCmd::GetFamily, nlas: vec![name] });
        lookup.finalize();
        let id = socket
            .request(lookup)?
            .pop()
            .and_then(|answer| attribute!(answer.payload.nlas, GenlCtrlAttrs::FamilyId(id) => *id));
        Ok(Self {
            socket,
            id: id.with_context(|| format!("the kernel has no {}", M::family_name()))?,
            messages: PhantomData,
        })
    }

    pub fn dump(&self, request: M) -> Result<Vec<M>> {
        let mut request = GenlMessage::from_payload(request);
        request.set_resolved_family_id(self.id);
        request.finalize();
        Ok(self.socket.dump_some(request, |answer| Some(answer.payload))?)
    }
}
