//! A real SSH server on each node. The nodes lack nettrace, and greet with a banner. Its window is as large as OpenSSH's.

use anyhow::Result;

use super::Lab;

impl Lab {
    /// Returns the `--via` prefix for the outside client. The servers may take a moment to listen.
    pub fn serve_ssh(&mut self) -> Result<String> {
        let home = self.master.directory.join("ssh");
        let home = home.display();
        self.netns("client").sh(&format!(
            "rm -rf {home}; mkdir -p {home}/.ssh; cd {home}
         ssh-keygen -q -t ed25519 -N '' -f key; cp key.pub .ssh/authorized_keys; chown 65534 key
         dropbearkey -t ed25519 -f host-key
         echo root:x:0:0::{home}:/bin/bash >passwd
         printf 'echo Welcome; PATH=/usr/sbin:/usr/bin:/sbin:/bin' >.bashrc"
        ))?;
        for node in self.world.all_nodes().collect::<Vec<usize>>() {
            // Each node has its own /run, and the first two may not run programs from it.
            let options = if node < 2 { "noexec" } else { "exec" };
            let server = format!(
            "mount --bind {home}/passwd /etc/passwd; mkdir {home}/{node}; mount -t tmpfs -o {options} run \
             {home}/{node}
             mount -t tmpfs shm /dev/shm; mkdir -p {home}/{node}/{prefix}; mount --rbind /run/{prefix} \
             {home}/{node}/{prefix}
             mount --rbind /run/netns $(mkdir {home}/{node}/netns; echo {home}/{node}/netns); mount --rbind \
             {home}/{node} /run
             exec dropbear -F -E -W 2097152 -r {home}/host-key -P {home}/{node}.pid",
            prefix = self.master.prefix
        );
            self.start(
                &format!("sshd-{node}"),
                self.node(node).command("unshare").args(["--mount", "sh", "-ec", &server]),
            )?;
        }
        Ok(format!(
            "ssh -F none -i {home}/key -o BatchMode=yes -o StrictHostKeyChecking=no -o \
         UserKnownHostsFile=/dev/null root@{{ip}}"
        ))
    }
}
