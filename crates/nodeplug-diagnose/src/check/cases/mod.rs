pub(super) mod recovery;
pub(super) mod registration;
