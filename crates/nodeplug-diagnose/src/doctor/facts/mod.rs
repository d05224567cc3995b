pub(super) mod node;
