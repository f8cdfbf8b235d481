from gates.checkpoint.safetensors.folder import FolderModel as FolderModel
