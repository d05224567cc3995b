pub(super) mod instance;
