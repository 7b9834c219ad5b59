//! A mesh's redirect lets its proxy's own packets pass, and knows them by their socket's owner or mark.

use nix::unistd::{Gid, Uid, setfsgid, setfsuid};

use crate::agent::facts::listeners::Owner;

/// While it lives, the calling thread's new sockets belong to another user. No other thread is affected.
pub struct Identity {
    before: (Uid, Gid),
}

impl Identity {
    pub fn take(owner: &Owner) -> Self {
        Self { before: (setfsuid(owner.uid.into()), setfsgid(owner.gid.into())) }
    }
}

impl Drop for Identity {
    fn drop(&mut self) {
        setfsuid(self.before.0);
        setfsgid(self.before.1);
    }
}
