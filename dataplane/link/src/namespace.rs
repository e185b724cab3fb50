use std::fs::{self, File};
use std::os::fd::{AsRawFd, RawFd};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use nix::mount::{MntFlags, MsFlags, mount, umount2};
use nix::sched::{CloneFlags, setns, unshare};

use crate::Error;
use crate::error::optional;

/// A network namespace, held open.
pub struct Namespace {
    file: File,
    path: PathBuf,
}

impl Namespace {
    pub fn open(path: &Path) -> Result<Self, Error> {
        // Without the flag, a path that names a FIFO would hang.
        let file = File::options().read(true).custom_flags(libc::O_NONBLOCK).open(path);
        let file = file.map_err(Error::during(format_args!("open network namespace {}", path.display())))?;
        Ok(Self { file, path: path.to_owned() })
    }

    pub fn current() -> Result<Self, Error> {
        Self::open(Path::new("/proc/thread-self/ns/net"))
    }

    /// A new one, which ends with this value and with the sockets that were opened in it.
    pub fn scratch() -> Result<Self, Error> {
        Self::current()?.run(|| {
            unshare(CloneFlags::CLONE_NEWNET).map_err(Into::into).map_err(Error::during("make a network namespace"))?;
            Self::current()
        })
    }

    pub fn is_current(&self) -> Result<bool, Error> {
        Ok(self.is(&Self::current()?))
    }

    pub fn is(&self, other: &Self) -> bool {
        let identity = |namespace: &Self| namespace.file.metadata().map(|file| (file.dev(), file.ino())).ok();
        identity(self) == identity(other)
    }

    /// Moves this thread into the namespace for as long as `action` runs.
    pub fn run<T>(&self, action: impl FnOnce() -> Result<T, Error>) -> Result<T, Error> {
        let home = Self::current()?;
        self.enter()?;
        let outcome = action();
        home.enter().and(outcome)
    }

    /// Keeps the namespace alive, by a mount at `path`, until [`unpin`](Self::unpin).
    pub fn pin_at(&self, path: &Path) -> Result<(), Error> {
        let hold = || {
            if let Some(parent) = path.parent() {
                fs::create_dir_all(parent)?;
            }
            File::create(path)?;
            Ok(mount(Some(&self.path), path, None::<&str>, MsFlags::MS_BIND, None::<&str>)?)
        };
        hold().map_err(Error::during(format_args!("hold a network namespace at {}", path.display())))
    }

    pub fn unpin(path: &Path) -> Result<(), Error> {
        while umount2(path, MntFlags::MNT_DETACH).is_ok() {}
        optional(fs::remove_file(path).map_err(Error::during(format_args!("remove {}", path.display())))).map(drop)
    }

    fn enter(&self) -> Result<(), Error> {
        let entered = setns(&self.file, CloneFlags::CLONE_NEWNET).map_err(Into::into);
        entered.map_err(Error::during(format_args!("enter network namespace {}", self.path.display())))
    }

    pub(crate) fn descriptor(&self) -> RawFd {
        self.file.as_raw_fd()
    }
}
