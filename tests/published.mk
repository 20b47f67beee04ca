# make -f tests/published.mk  tests the models of gemma, Tunix and Keras, in an environment of
#                             their own; ARGS go to pytest

.PHONY: published

# Of what gemma and Tunix require, only their models' imports are installed: the rest is for their
# trainers, and takes pip many minutes to resolve. TensorFlow 2.22, which gemma imports, fails to
# import with NumPy 2.6.
published:
	$(MAKE) setup VENV=build/published GPU= REQUIREMENTS="chex cloudpickle einops \
		etils[edc,enp,epath,epy,etree] immutabledict ipython jaxtyping lark ml_collections regex \
		sentencepiece tensorflow-cpu typeguard 'numpy<2.6'"
	build/published/bin/python -m pip install --quiet --no-deps \
		gemma==4.0.1 google-tunix==0.1.8 kauldron==1.4.4 clu dialog
	build/published/bin/python -m pytest tests/conversion/test_published_models.py $(ARGS)
