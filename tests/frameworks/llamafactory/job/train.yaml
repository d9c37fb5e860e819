### model
model_name_or_path: model
trust_remote_code: true
train_from_scratch: true

### method
stage: sft
do_train: true
finetuning_type: full
deepspeed: ds_z3_config.json  # choices: [ds_z2_config.json, ds_z3_config.json]

### dataset
dataset: samples
template: empty
cutoff_len: 64
disable_shuffling: true

### output
output_dir: saves
logging_steps: 1
disable_tqdm: true
save_strategy: "no"
report_to: none
swanlab_api_key: not-for-a-snapshot

### train
ddp_backend: gloo
optim: sgd
per_device_train_batch_size: 1
num_train_epochs: 1
ddp_find_unused_parameters: false
