//! Text that may be a credential.

use std::fmt;

use secrecy::{ExposeSecret as _, SecretString};
use serde::{Deserialize, Deserializer};

/// What stands in a secret's place in a printed command.
pub const MASK: &str = "SECRET";

/// Text that cannot be printed, logged or recorded: it has no `Display` and no `Serialize`, and its `Debug` is
/// [`MASK`]. It leaves a process only in a [`ToAgent`](crate::protocol::ToAgent) and in the request itself.
#[derive(Clone)]
pub struct Secret(SecretString);

impl Secret {
    /// The text, for a parser or for the place that it is meant for. Never put it in a message.
    pub fn expose(&self) -> &str {
        self.0.expose_secret()
    }
}

impl From<String> for Secret {
    fn from(text: String) -> Self {
        Self(text.into())
    }
}

impl From<&str> for Secret {
    fn from(text: &str) -> Self {
        Self(text.into())
    }
}

impl PartialEq for Secret {
    fn eq(&self, other: &Self) -> bool {
        self.expose() == other.expose()
    }
}

impl fmt::Debug for Secret {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str(MASK)
    }
}

impl<'de> Deserialize<'de> for Secret {
    fn deserialize<D: Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
        String::deserialize(input).map(Self::from)
    }
}
