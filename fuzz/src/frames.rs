//! Whatever one side reads of the other, it would write the same way on one line.

use std::fmt::Debug;

use futures_util::FutureExt as _;
use nettrace_core::{
    protocol::{Reader, Report, Request, frame},
    words::is_unprintable,
};
use serde::{Serialize, de::DeserializeOwned};

pub fn check(input: &[u8]) {
    read_all::<Report>(input);
    read_all::<Request>(input);
}

fn read_all<T: Serialize + DeserializeOwned + PartialEq + Debug>(input: &[u8]) {
    let mut reader = Reader::new(input);
    loop {
        match reader.next::<T>().now_or_never().expect("bytes in memory are ready") {
            Ok(None) => return,
            Err(error) => return assert!(!error.to_string().contains(is_unprintable), "{error:?}"),
            Ok(Some(message)) => {
                let line = frame(&message);
                assert_eq!(line.iter().position(|&byte| byte == b'\n'), Some(line.len() - 1));
                assert_eq!(serde_json::from_slice::<T>(&line).unwrap(), message);
            }
        }
    }
}
