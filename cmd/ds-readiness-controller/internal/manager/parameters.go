package manager

import (
	"context"
	"fmt"
	"maps"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/dsreadinesscontroller/ds-readiness-controller/internal/names"
	"github.com/dsreadinesscontroller/ds-readiness-controller/internal/state"
)

// parameters is what the admission policies read. It comes from accepted input
// only: an invalid key would fail every write that a policy matches.
func parameters(current *state.State) map[string]string {
	gate := current.Accepted.Gate
	data := map[string]string{names.ParameterTolerationKeys: gate.Taint.Key, "taintValue": gate.Taint.Value, "taintEffect": string(gate.Taint.Effect)}
	// No node may be gated that nobody would open.
	if !gate.DryRun && !current.Released() {
		data[names.ParameterTaintKey] = gate.Taint.Key
	}
	return data
}

func (in *input) keepParameters(ctx context.Context) error {
	current, name := in.store.Get(), names.Parameters(in.key.Name)
	if current.Accepted == nil || !in.parameters.Synced() {
		return nil
	}
	wanted := &corev1.ConfigMap{ObjectMeta: metav1.ObjectMeta{Name: name}, Data: parameters(current)}
	client := in.client.CoreV1().ConfigMaps(in.key.Namespace)
	var err error
	switch seen := in.parameters.Get(in.key.Namespace, name); {
	case seen == nil:
		_, err = client.Create(ctx, wanted, metav1.CreateOptions{})
	case !maps.Equal(seen.Data, wanted.Data):
		wanted.ObjectMeta = seen.ObjectMeta
		_, err = client.Update(ctx, wanted, metav1.UpdateOptions{})
	}
	// The cache is behind, and will wake us.
	if err == nil || apierrors.IsAlreadyExists(err) || apierrors.IsConflict(err) {
		return nil
	}
	return fmt.Errorf("storing the admission policies' parameters: %w", err)
}
